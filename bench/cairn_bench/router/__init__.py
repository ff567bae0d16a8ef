"""`cairn bench router`: what a router itself costs, over workers that cost nothing."""
