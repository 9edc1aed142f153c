"""The space that is searched: its metric, its vector type, and its transform for indexes.

Other code asks these classes what it needs to know, and never tests a metric's or a type's name.
"""
