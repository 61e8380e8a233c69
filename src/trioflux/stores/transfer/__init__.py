"""Moves a deployment from one store to another, through an export file."""

from trioflux.stores.transfer.exporting import export_store
from trioflux.stores.transfer.importing import import_store

__all__ = ["export_store", "import_store"]
