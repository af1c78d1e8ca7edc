"""A small core, and a folder for each family of ops: its checks, tile choice and plans. None knows any vendor."""

from portakern.ops import attention, int8, inverse, softmax

FAMILIES = {family.name: family for family in (attention.FAMILY, softmax.FAMILY, int8.FAMILY, inverse.FAMILY)}
