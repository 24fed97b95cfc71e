from tokenpace.engine.hosting.served import NotOffered, NotReady
from tokenpace.engine.hosting.served import ServedTargets as Menu

__all__ = ["Menu", "NotOffered", "NotReady"]
