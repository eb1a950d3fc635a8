"""What only files of earlier releases need. It is imported when such a file is opened.

In the first release, 27ed713, a layer fed its graph through hidden parameters, its *settings*: a
rate, its schedule's share, and a counter of seeded calls.
"""
