"""Reports and comparisons of eval logs, as tables, data files and plots.

These terms are used throughout the package:

* A sample "fit" if its prompt fit in the model's context window. "Coverage" is the fraction of
  samples that fit.
* A "bin" is a range of prompt lengths, and a "cell" is a pair of a needle count and a bin.
* An "eval configuration" is the data, grader, variant and task version. Scores are comparable only
  within one configuration.
* A "reference" is a score that someone else published. The public API and the report's text call it
  a "published figure".
* A "search" is a run with `usable_at`, which sends only the samples that it needs to find the
  usable context (the longest bin up to which every bin reaches a threshold).
* A statistic is "withheld" if it is not reported because its value would mislead.
* Scores are stored as fractions from 0 to 1, and displayed in "points" from 0 to 100.
"""
