"""What only programs and files of the first release, 27ed713, need.

There a layer fed its graph through hidden parameters, its *settings*: a rate, its schedule's share,
and a counter of seeded calls.
"""
