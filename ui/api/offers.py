from collections.abc import Sequence

from tokenpace.engine.core.target import Target
from tokenpace.engine.engine import Engine
from tokenpace.engine.hosting.served import NotOffered, ServedTargets
from tokenpace.ui.api.errors import ApiError


class Offers:
    def __init__(self, engine: Engine, named: Sequence[Target], menu: ServedTargets | None = None) -> None:
        self._served = served = menu or ServedTargets(engine, named, prepare=False)
        self.ids, self.preload = served.ids, served.preload
        self.public_name, self.folders = served.public_name, served.folders
        served.start()

    def resolve(self, name: str) -> Target:
        try:
            return self._served.spelling(name)
        except NotOffered:
            raise ApiError(
                404,
                "This server has no such model. GET /v1/models lists those that it has; "
                "its operator can add one with `tokenpace models convert` or `tokenpace serve -m`.",
                "model",
                "model_not_found",
            ) from None


class PublicOffers(Offers):
    def __init__(self, engine: Engine, menu: ServedTargets) -> None:
        super().__init__(engine, [], menu)
