"""flash-attn's losses."""
