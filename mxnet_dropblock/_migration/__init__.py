"""The code that only files of earlier releases need.

This folder is imported when such a file is opened. ``Block.load`` also imports it for any net with
layers, to see whether its file is an old one. The earlier releases differ from today's as follows:

- In the first release, 27ed713, a layer fed its graph through hidden parameters, called its
  *settings*. They held its rate, its schedule's share, and a counter of its seeded calls.
- In the second and third, 0cc935f and 52007cb, a layer that was called on a Symbol still had its
  rate as an auxiliary state. Some layers in the model zoos' ResNets also had other paths.
- In the third, a ramp had no position of its own, and read the optimizer's count of updates.
- In the fourth, 71a62eb, an AdaptiveSchedule had no `reference`.
"""
