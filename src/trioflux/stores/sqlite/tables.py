"""The SQLite store's queries, by subject. They block, and one thread at a time runs them."""

import sqlite3

from trioflux.core.limits import Limits
from trioflux.stores.sqlite.frames import FrameTables
from trioflux.stores.sqlite.quotas import Quotas
from trioflux.stores.sqlite.session_writer import SessionWriter
from trioflux.stores.sqlite.sessions import SessionReader
from trioflux.stores.sqlite.uploads import FileTables


class Tables:
    def __init__(self, db: sqlite3.Connection, limits: Limits) -> None:
        quotas = Quotas(db, limits)
        self.frames = FrameTables(db)
        self.files = FileTables(db, quotas)
        self.sessions = SessionReader(db, self.frames)
        self.writer = SessionWriter(db, self.frames, self.files, quotas)
