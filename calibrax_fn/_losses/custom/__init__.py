"""The building blocks of every loss. `calibrax_fn.custom` exports them."""
