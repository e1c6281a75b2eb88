"""Writes a regression as a calculator, on one page that needs no network."""

from fedstudy.export.calculator.calculator_page import write_calculator

__all__ = ["write_calculator"]
