"""What compare.py and cost.py share: processes, the simulated fleet and the gateways."""
