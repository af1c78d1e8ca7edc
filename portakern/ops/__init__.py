"""A small core, and a folder for each family of ops: its checks, tile choice and plans. None knows any vendor."""

from portakern.ops import attention, delta_rule, int8, inverse, softmax

FAMILIES = {module.FAMILY.name: module.FAMILY for module in (attention, softmax, int8, inverse, delta_rule)}
