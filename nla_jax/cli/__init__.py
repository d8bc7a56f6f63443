"""The `nla` command, with one module per subcommand.

Commands import the rest of the package inside their functions, so that `--help` does not load JAX.
"""
