"""What records: nodes, graphs, operators, and the graph form."""
