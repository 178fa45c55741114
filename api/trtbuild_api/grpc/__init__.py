"""The Open Inference Protocol over gRPC, as a transport for `InferenceService`.

It is built on h2 and not on grpcio, whose server tells of a message only once all of it is in memory. Here a call is
admitted by its key and its announced size, before its client may send the rest.
"""
