"""What every public function promises about its input: types, ranges, dtypes and placement."""
