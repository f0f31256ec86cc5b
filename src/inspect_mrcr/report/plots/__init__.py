"""The plots of reports and comparisons. Matplotlib is imported only when one is drawn."""
