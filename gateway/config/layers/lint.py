"""The `lint` layer, which checks that the other layers of its stack keep the contract."""

from gateway.config.fields import Section
from gateway.config.layers.spec import EVERY_SCOPE, BuildContext, LayerSpec, always
from middleware.layer import Middleware


def _build(options: Section, context: BuildContext) -> Middleware:
    from middleware.testing import Lint  # a gateway that doesn't list it needn't import the test kit

    return Lint()


SPEC = LayerSpec(options=Section, build=_build, scopes=EVERY_SCOPE, reads_request_late=always)
