"""This package keeps the file that `GEMMGEN_RECORD` names: a suite of a program's products, with counts."""
