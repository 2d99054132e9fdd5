"""What the two ends of each connection agree on: XML-RPC, node messages, step frames and SSH command lines."""
