# The compiled module. python/src/ defines its members.
from typing import Any

def __getattr__(name: str) -> Any: ...
