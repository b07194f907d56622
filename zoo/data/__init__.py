"""The user's tables and images to arrays and back, and the schema that remembers how."""

from zoo.data.columns.column import Column
from zoo.data.columns.table import Table
from zoo.data.images import Images
from zoo.data.preparing import prepare
from zoo.data.reading.files import read
from zoo.data.reading.folders import LabelledImages
from zoo.data.schema import Codec, Schema
from zoo.data.writing import write_table

__all__ = [
    "Codec",
    "Column",
    "Images",
    "LabelledImages",
    "Schema",
    "Table",
    "prepare",
    "read",
    "write_table",
]
