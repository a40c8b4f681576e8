"""The live page of a runtime. Nothing here is imported until it is started.

One thread (`sampler`) asks the nodes, and only while somebody watches. Requests are answered from
its last sample (`site`), so they never reach a node. `server` and `asgi` are two ways in, and the
browser draws the page from the files in `page/`.
"""
