"""The Open Inference Protocol over gRPC, as a transport for `InferenceService`.

It is built on h2, so that a call is admitted by its key and its announced size before its client may send the rest.
grpcio and grpclib give a handler a message's size only once all of it is in memory. Their calls can be counted but not
their bytes, so a few large messages pass the memory limit. grpcio also adds 19 MB to the small install, and grpclib
takes over twice the CPU time for a large tensor.
"""
