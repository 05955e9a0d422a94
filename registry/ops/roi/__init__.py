"""Region ops: a fixed-size summary of each box of a feature map, or of a pyramid of them."""
