"""fedstudy"""
