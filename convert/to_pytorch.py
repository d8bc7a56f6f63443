"""Export for kitft or EasyNLA: `python convert/to_pytorch.py RUN --out DIR [--merge]`."""

import sys

from nla_jax.cli.main import main

if __name__ == "__main__":
    main(["convert", "--to", "pytorch", *sys.argv[1:]])
