"""Open-set identification: assign an embedding to a known class, or reject it as unknown."""
