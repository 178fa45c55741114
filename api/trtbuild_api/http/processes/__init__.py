"""One server on several cores.

The first process owns the store and runs the builds. The others, its followers, share its port and run inference
on engines of their own. They hand it every other request.
"""
