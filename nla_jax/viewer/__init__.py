"""The local web server behind `nla view`."""
