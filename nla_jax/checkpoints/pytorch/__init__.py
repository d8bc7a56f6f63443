"""The checkpoint layouts of kitft and EasyNLA."""
