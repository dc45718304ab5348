"""The one ``init`` and ``update`` that every optimizer shares: trees, storage and placement."""
