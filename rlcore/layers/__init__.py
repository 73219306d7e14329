"""The kinds of layer from which a family builds its decoder. Each kind is a folder with the same three files:

    kind.py        its tensors, its cost, and what it demands of a layout; plain data, which any process may import
    training.py    its Megatron modules
    decoding.py    its forward pass in the built-in engine

The files of those names in this folder hold what all kinds share. Only ranks import the last two.
"""
