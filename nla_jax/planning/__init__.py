"""How a run is laid out on its devices, worked out from shapes alone."""
