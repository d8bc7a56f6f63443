"""A reference NLA in transformers and PEFT, which `nla parity` runs in a subprocess.

It reads kitft's and EasyNLA's files itself, and shares no code with nla_jax. It has not been
tested on CUDA.
"""
