"""Search for token swaps that raise FVE: `python scripts/gcg.py NLA --vectors F --out F.jsonl`."""

import sys

from nla_jax.cli.main import main

if __name__ == "__main__":
    main(["gcg", *sys.argv[1:]])
