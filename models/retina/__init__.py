"""The networks of the retina task (Table 3 of Rahmani, Psaltis and Moser), and their baselines."""
