"""What only files of earlier releases need. It is imported when such a file is opened.

- In the first release, 27ed713, a layer fed its graph through hidden parameters, its *settings*: a
  rate, its schedule's share, and a counter of seeded calls.
- In the second and third, 0cc935f and 52007cb, a layer that was called on a Symbol still had its
  rate as an auxiliary state, and the model zoos' ResNets had paths of their own for some layers.
- In the third, a ramp had no position: it read the optimizer's count.
- In the fourth, 71a62eb, an AdaptiveSchedule had no reference.
"""
