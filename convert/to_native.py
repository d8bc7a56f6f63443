"""Import kitft or EasyNLA checkpoints: `python convert/to_native.py --av A --ar R --out DIR`."""

import sys

from nla_jax.cli.main import main

if __name__ == "__main__":
    main(["convert", "--to", "native", *sys.argv[1:]])
