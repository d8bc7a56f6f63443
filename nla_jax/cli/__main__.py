from nla_jax.cli.main import main

main()
