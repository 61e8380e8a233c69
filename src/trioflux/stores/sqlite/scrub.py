"""Zeroes the unallocated region of b-tree pages, which `PRAGMA secure_delete` misses.

When SQLite rebalances a page, stale copies of its rows stay between the cell pointers and the cell
content, and outlive the rows. Only `VACUUM` removes them, and it blocks writes while it rewrites
the whole file. The region has no meaning in the format (https://sqlite.org/fileformat2.html), so
zeroing it changes nothing for a concurrent reader or after a crash.
"""

import os
import struct

_BTREE_POINTER_MAP_TYPES = (1, 5)
_HEADER_BYTES_BY_PAGE_TYPE = {2: 12, 5: 12, 10: 8, 13: 8}
_LOCK_BYTE_OFFSET = 1 << 30
_POINTER_MAP_ENTRY_BYTES = 5
_unpack_page_header = struct.Struct(">BxxHH").unpack_from


def scrub_pages(descriptor: int, page_size: int, page_numbers: range) -> None:
    """Zero the unallocated region of each b-tree page in `page_numbers`, which begin at 3 or more.

    `descriptor` is the database file. It must have auto-vacuum on and an empty WAL, and the caller
    must hold its write lock.
    """
    usable_size = page_size - os.pread(descriptor, 1, 20)[0]
    pages_per_map = usable_size // _POINTER_MAP_ENTRY_BYTES + 1
    pages = os.pread(
        descriptor, len(page_numbers) * page_size, (page_numbers.start - 1) * page_size
    )
    pointer_maps: dict[int, bytes] = {}
    for index, page_number in enumerate(page_numbers):
        offset = index * page_size
        page_type, cell_count, content_start = _unpack_page_header(pages, offset)
        if (header_bytes := _HEADER_BYTES_BY_PAGE_TYPE.get(page_type)) is None:
            continue
        start, stop = offset + header_bytes + 2 * cell_count, offset + content_start
        if start >= stop or content_start > usable_size or pages[start:stop] == bytes(stop - start):
            continue
        # Other kinds of page can begin with the same byte, so the pointer map decides.
        map_number = (page_number - 2) // pages_per_map * pages_per_map + 2
        if (map_number - 1) * page_size == _LOCK_BYTE_OFFSET:
            map_number += 1
        if map_number not in pointer_maps:
            pointer_maps[map_number] = os.pread(descriptor, page_size, (map_number - 1) * page_size)
        entry_offset = (page_number - map_number - 1) * _POINTER_MAP_ENTRY_BYTES
        if entry_offset >= 0 and pointer_maps[map_number][entry_offset] in _BTREE_POINTER_MAP_TYPES:
            os.pwrite(descriptor, bytes(stop - start), (page_numbers.start - 1) * page_size + start)
