from tokenpace.engine.studies.kind import Publish
from tokenpace.engine.studies.study import Study as Task

__all__ = ["Publish", "Task"]
