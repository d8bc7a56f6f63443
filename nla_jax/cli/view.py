"""`nla view`."""

from importlib.util import find_spec
from typing import Annotated

from typer import Option

from nla_jax.cli import options
from nla_jax.errors import InputError


@options.with_source
def view(
    source: options.Source,
    port: Annotated[int, Option(min=0, max=65535, help="The port; 0 selects a free one.")] = 8421,
    variance: options.Variance = None,
    dtype: options.Dtype = "auto",
) -> None:
    """Read and steer a model in a browser. The page is served on 127.0.0.1."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("the viewer needs the extra `view`: pip install '.[view]' in the checkout")
    from nla_jax.autoencoder.metrics import check_variance
    from nla_jax.progress import logger
    from nla_jax.viewer.server import listen, serve

    check_variance(variance)
    with listen(port) as listener:
        nla = source.load(dtype)
        nla.require("av")
        logger.info(f"base model: {nla.base_model.name}")  # Raises if it is unavailable.
        nla.variance = variance or nla.variance
        host, bound_port = listener.getsockname()
        print(f"Open http://{host}:{bound_port}/ in a browser. Ctrl-C stops.", flush=True)
        serve(nla, listener)
