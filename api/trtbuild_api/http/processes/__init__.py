"""One server on several cores.

A supervisor forks the processes, and replaces any that dies or hangs. The first owns the store and runs the builds.
The others, its followers, share its port and run inference on engines of their own. They hand it every other request.
"""
