"""KServe's gRPC: NVIDIA's own client, unmodified, and a bare HTTP/2 client for calls that it cannot make."""

import json
import re
import socket
import struct
from contextlib import ExitStack, closing

import grpc
import h2.connection
import h2.events
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from google.protobuf import json_format
from hyperframe.frame import GoAwayFrame
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import np_to_triton_dtype

import trtbuild
from tests.frontends.onnx.models import model
from tests.support.server import Server, cli, wait_for
from trtbuild_api.grpc.messages import MESSAGES
from trtbuild_api.grpc.tensors import InferMessage, name_and_raw_offset

WIDTH, MIB = 1 << 16, 1 << 20
KEY, WRONG_KEY = {"authorization": "Bearer secret"}, {"authorization": "Bearer x"}
SERVICE = "/inference.GRPCInferenceService/"
ROWS = np.random.default_rng(0).standard_normal((8, WIDTH), np.float32)  # 2 MiB
VALUES = {
    "fp32": np.float32([1.5, -0.0, np.inf]),
    "int": np.int32([-(2**31), 2**31 - 1, 0]),
    "int64": np.int64([-(2**63), 2**63 - 1, 300]),
    "uint": np.uint8([0, 128, 255]),
    "bool": np.array([True, False, True]),
}
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder, kinds = tmp_path_factory.mktemp("bundles"), ("float", "int32", "int64", "uint8", "bool")
    inputs, outputs = (
        ", ".join(f"{kind}[3] {name}_{end}" for kind, name in zip(kinds, VALUES, strict=True))
        for end in ("in", "out")
    )
    copies = "\n".join(f"{name}_out = Identity({name}_in)" for name in VALUES)
    models = {
        "relu": (f"(float[n,{WIDTH}] x) => (float[n,{WIDTH}] y) {{ y = Relu(x) }}", {"max_batch": 8}),
        "half": ("(float16[3] x) => (float16[3] y) { y = Identity(x) }", {"precision": "fp16"}),
        "types": (f"({inputs}) => ({outputs}) {{ {copies} }}", {}),
    }
    for name, (text, options) in models.items():
        (source := folder / f"{name}.onnx").write_bytes(model(text).SerializeToString())
        trtbuild.build(source, target="portable", verify=False, **{"precision": "fp32"} | options).save(
            folder / f"{name}.trt"
        )
    return [folder / f"{name}.trt" for name in models]


@pytest.fixture(scope="module")
def server(tmp_path_factory, bundles):
    settings = {"max_tensor_mb": 3, "max_queued_mb": 16, "max_queued_requests": 100}
    keys = "secret:infer,builder:build"
    with Server(tmp_path_factory.mktemp("grpc"), *bundles, grpc_port=0, api_keys=keys, **settings) as running:
        running.http.headers.update(KEY)
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as connected:
        yield connected


def inputs(**tensors):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in tensors.items()
    ]


def raw_request(x=ROWS, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
    fields = {"model_name": "relu", "inputs": [tensor], "raw_input_contents": [x.tobytes()]} | fields
    return service_pb2.ModelInferRequest(**fields).SerializeToString()


def typed_request(**changes):
    tensors = [
        {
            "name": f"{name}_in",
            "datatype": np_to_triton_dtype(x.dtype),
            "shape": x.shape,
            "contents": changes.get(name, {f"{name}_contents": x.tolist()}),
        }
        for name, x in VALUES.items()
    ]
    return service_pb2.ModelInferRequest(model_name="types", inputs=tensors).SerializeToString()


def call(server, message, method="ModelInfer", headers=KEY, **options):
    with grpc.insecure_channel(server.grpc_address) as channel:
        return channel.unary_unary(SERVICE + method)(message, 120, tuple(headers.items()), **options)


def result_of(message):
    return triton.InferResult(service_pb2.ModelInferResponse.FromString(message))


def metric(server, name):
    values = dict(line.rpartition(" ")[::2] for line in server.http.get("/metrics").text.splitlines())
    return float(values.get(f"trtbuild_{name}", 0))


def wait_for_requests(server, count):
    wait_for(lambda: metric(server, 'queue_depth{queue="requests"}') == count)


class Bare:
    """A client that can stop anywhere. It reads only when told to, and keeps what each stream was answered."""

    makes_room = True

    def __init__(self, server):
        host, port = server.grpc_address.split(":")
        self.socket, self.h2 = socket.create_connection((host, int(port)), 120), h2.connection.H2Connection()
        self.close, self.trailers, self.bodies, self.was_told_to_go = self.socket.close, {}, {}, False
        self.h2._frame_dispatch_table[GoAwayFrame] = self._note_goaway  # h2 would end the open streams too
        self.h2.initiate_connection()
        self.read()

    def _note_goaway(self, _):
        self.was_told_to_go = True
        return [], []

    def start(self, message, share=1.0):
        """Sends that share of the message. Returns the stream, and the rest."""
        stream, whole = self.h2.get_next_available_stream_id(), struct.pack(">BI", 0, len(message)) + message
        head = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": SERVICE + "ModelInfer"}
        self.h2.send_headers(stream, list((head | KEY).items()))
        self.send(stream, whole[: (cut := int(share * len(whole)))], end=share == 1)
        return stream, whole[cut:]

    def send(self, stream, data, end=True):
        data = memoryview(data)
        while data and stream not in self.trailers:
            if room := min(self.h2.local_flow_control_window(stream), self.h2.max_outbound_frame_size):
                self.h2.send_data(stream, data[:room], end_stream=end and len(data) <= room)
                data = data[room:]
            else:
                self.read()
        self.socket.sendall(self.h2.data_to_send())

    def read(self):
        self.socket.sendall(self.h2.data_to_send())
        for event in self.h2.receive_data(received := self.socket.recv(MIB)):
            if isinstance(event, h2.events.DataReceived):
                self.bodies.setdefault(event.stream_id, bytearray()).extend(event.data)
                if self.makes_room:
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif b"grpc-status" in (headers := dict(getattr(event, "headers", ()))):
                self.trailers[event.stream_id] = headers
        return received

    def code(self, stream):
        while stream not in self.trailers:
            assert self.read(), "the connection has closed"
        return next(x for x in Code if x.value[0] == int(self.trailers[stream][b"grpc-status"]))

    def output(self, stream):
        assert self.code(stream) == Code.OK
        return result_of(bytes(self.bodies[stream][5:])).as_numpy("y")


def test_each_field_is_numbered_as_in_nvidias_messages():
    def assert_within(ours, theirs):
        for field in ours.fields:
            if (theirs.name, field.name) == ("TensorMetadata", "parameters"):  # it is never set there
                continue
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (
                other.number,
                other.type,
                other.is_repeated,
            )
            if field.message_type:
                assert_within(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert other.enum_type.values_by_name[value.name].number == value.number

    pairs = {
        "InferRequest": service_pb2.ModelInferRequest,
        "InferResponse": service_pb2.ModelInferResponse,
        "ModelMetadata": service_pb2.ModelMetadataResponse,
        "ModelConfig": model_config_pb2.ModelConfig,
        "IndexRequest": service_pb2.RepositoryIndexRequest,
        "Index": service_pb2.RepositoryIndexResponse,
    }
    for name, theirs in pairs.items():
        assert_within(MESSAGES[name].DESCRIPTOR, theirs.DESCRIPTOR)


def test_health_metadata_and_config_are_those_of_http(server, client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)  # with no key
    index = {"models": server.http.post("/v2/repository/index").json()}
    for answer, expected in [
        (client.get_server_metadata(KEY), server.http.get("/v2").json()),
        (client.get_model_metadata("types", headers=KEY), server.http.get("/v2/models/types").json()),
        (
            client.get_model_config("relu", headers=KEY).config,
            server.http.get("/v2/models/relu/config").json(),
        ),
        (client.get_model_repository_index(KEY), index),
    ]:
        assert answer == json_format.ParseDict(expected, type(answer)())
    asked = [
        ("relu", ""),
        ("relu", "1"),
        ("relu", next(x["version"] for x in index["models"] if x["name"] == "relu")),
        ("relu", "2"),
        ("other", ""),
    ]
    assert [client.is_model_ready(*x, headers=KEY) for x in asked] == [True, True, True, False, False]


def test_raw_contents_with_the_metrics_and_the_log(server, client):
    answered = 'inference_seconds_count{name="relu",status="200"}'
    before, headers = metric(server, answered), KEY | {"x-request-id": "mine"}
    answer = client.infer("relu", inputs(x=ROWS), request_id="猫", headers=headers)
    np.testing.assert_array_equal(answer.as_numpy("y"), np.maximum(ROWS, 0), strict=True)
    about = answer.get_response()
    assert (about.id, about.model_name, about.parameters["device"].string_param) == ("猫", "relu", "cpu")
    assert metric(server, answered) == before + 1
    assert metric(server, f'request_seconds_count{{method="GRPC",route="{SERVICE}ModelInfer",status="200"}}')
    logged = json.loads(wait_for(lambda: re.search(r'.*"request_id":"mine".*', server.log.read_text()))[0])
    assert (logged["method"], logged["path"], logged["status"]) == ("GRPC", SERVICE + "ModelInfer", 200)


def test_every_datatype_raw_and_typed(server, client):
    sent = inputs(**{f"{name}_in": x for name, x in VALUES.items()})
    for answer in (client.infer("types", sent, headers=KEY), result_of(call(server, typed_request()))):
        for name, x in VALUES.items():
            np.testing.assert_array_equal(answer.as_numpy(f"{name}_out"), x, strict=True)
    half = np.float16([1.5, -65504, 6e-8])  # the protocol has no typed contents for it
    answer = client.infer("half", inputs(x=half), headers=KEY)
    np.testing.assert_array_equal(answer.as_numpy("y"), half, strict=True)
    wanted = ["bool_out", "int_out"]
    answer = client.infer("types", sent, outputs=list(map(triton.InferRequestedOutput, wanted)), headers=KEY)
    assert [y.name for y in answer.get_response().outputs] == wanted
    large = {
        "name": "x",
        "datatype": "FP32",
        "shape": ROWS.shape,
        "contents": {"fp32_contents": ROWS.ravel()},
    }
    answer = result_of(call(server, raw_request(inputs=[large], raw_input_contents=[])))
    np.testing.assert_array_equal(answer.as_numpy("y"), np.maximum(ROWS, 0))


def test_calls_on_one_channel_get_their_own_answers(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        infer, rows = channel.unary_unary(SERVICE + "ModelInfer"), [ROWS[:1] + n for n in range(20)]
        futures = [
            infer.future(raw_request(x, id="n" * n), 120, tuple(KEY.items())) for n, x in enumerate(rows)
        ]
        for future, x in zip(futures, rows, strict=True):
            np.testing.assert_array_equal(result_of(future.result()).as_numpy("y"), np.maximum(x, 0))


def _with_parameter(**parameter):
    return raw_request(outputs=[{"name": "y", "parameters": parameter}])


REFUSALS = {
    "no key": (raw_request(), {"headers": {}}, Code.UNAUTHENTICATED, "missing or wrong"),
    "wrong key": (b"", {"headers": WRONG_KEY, "method": "ModelConfig"}, Code.UNAUTHENTICATED, "wrong"),
    "wrong scope": (raw_request(), {"headers": {"authorization": "Bearer builder"}}, Code.PERMISSION_DENIED, "infer"),
    "unknown model": (raw_request(model_name="猫%41"), {}, Code.NOT_FOUND, "'猫%41'"),
    "long name": (raw_request(model_name="猫" * 9000), {}, Code.NOT_FOUND, "猫"),
    "unknown version": (raw_request(model_version="2"), {}, Code.NOT_FOUND, "no version '2'"),
    "wrong shape": (raw_request(ROWS[:, :9]), {}, Code.INVALID_ARGUMENT, str(WIDTH)),
    "too few values": (raw_request(raw_input_contents=[bytes(8)]), {}, Code.INVALID_ARGUMENT, "do not fill"),
    "half a value": (raw_request(raw_input_contents=[bytes(6)]), {}, Code.INVALID_ARGUMENT, "no whole number"),
    "spare contents": (raw_request(raw_input_contents=[b"", b""]), {}, Code.INVALID_ARGUMENT, "1 inputs and 2"),
    "wrong field": (typed_request(int={"int64_contents": [1] * 3}), {}, Code.INVALID_ARGUMENT, "go in int_contents"),
    "out of range": (typed_request(uint={"uint_contents": [256] * 3}), {}, Code.INVALID_ARGUMENT, "UINT8 cannot hold"),
    "unknown output": (raw_request(outputs=[{"name": "z"}]), {}, Code.INVALID_ARGUMENT, "'z' is not an output"),
    "top classes": (_with_parameter(classification={"int64_param": 2}), {}, Code.INVALID_ARGUMENT, "classification"),
    "shared memory": (_with_parameter(shared_memory_region={"string_param": "a"}), {}, Code.INVALID_ARGUMENT, "shared"),
    "not protobuf": (raw_request()[:-1], {}, Code.INVALID_ARGUMENT, "not valid protobuf"),
    "a million inputs": (b"\x2a\0" * MIB, {}, Code.INVALID_ARGUMENT, "not tensor data"),
    "oversized": (raw_request(np.tile(ROWS, 2)), {}, Code.RESOURCE_EXHAUSTED, "TRTBUILD_MAX_TENSOR_MB"),
    "oversized probe": (bytes(MIB), {"headers": {}, "method": "ServerLive"}, Code.RESOURCE_EXHAUSTED, "4,096"),
    "compressed": (bytes(4 * MIB), {"compression": grpc.Compression.Gzip}, Code.UNIMPLEMENTED, "Compressed"),
    "unknown method": (b"", {"method": "ModelStreamInfer"}, Code.UNIMPLEMENTED, "There are ModelInfer"),
}  # fmt: skip


@pytest.mark.parametrize("case", REFUSALS)
def test_each_refusal_has_its_status(server, case):
    message, options, code, phrase = REFUSALS[case]
    with pytest.raises(grpc.RpcError) as refusal:
        call(server, message, **options)
    assert (refusal.value.code(), phrase in refusal.value.details()) == (code, True), refusal.value.details()


def test_a_channel_outlives_its_refusals(client):
    for x, status in [(np.tile(ROWS, 16), "RESOURCE_EXHAUSTED"), (ROWS[0], "INVALID_ARGUMENT")]:
        with pytest.raises(triton.InferenceServerException, match=status):
            client.infer("relu", inputs(x=x), headers=KEY)
    assert client.infer("relu", inputs(x=ROWS), headers=KEY).as_numpy("y").shape == ROWS.shape


def test_many_large_messages_share_the_memory_limit_with_http(server):
    process, message = psutil.Process(server.process.pid), raw_request()
    call(server, message)
    before = process.memory_info().rss
    with closing(Bare(server)) as bare:
        streams = [bare.start(message, 0.99)[0] for _ in range(64)]  # 128 MiB, under a limit of 16
        assert {bare.code(stream) for stream in streams[7:]} == {Code.UNAVAILABLE}
        assert b"TRTBUILD_MAX_QUEUED_MB" in bare.trailers[streams[-1]][b"grpc-message"]
        assert process.memory_info().rss - before < 40 * MIB
        assert server.http.post("/v2/models/relu/infer", content=bytes(2 * MIB)).status_code == 429
        bare.h2.reset_stream(streams[0])
        bare.send(streams[0], b"")
        wait_for_requests(server, 6)
    wait_for_requests(server, 0)
    call(server, message)


def test_answers_that_are_not_read_count_too(server):
    with closing(Bare(server)) as bare:
        bare.makes_room, encoded = False, 'stage_seconds_count{stage="encode"}'
        before = metric(server, encoded)
        for _ in range(3):  # each holds 2 MiB, and as much for its answer
            bare.start(raw_request())
        wait_for(lambda: metric(server, encoded) == before + 3)
        assert bare.code(bare.start(raw_request())[0]) == Code.UNAVAILABLE
    wait_for_requests(server, 0)


def test_calls_count_among_the_requests_in_progress(server):
    with closing(Bare(server)) as bare:
        streams = [bare.start(b"", 0)[0] for _ in range(101)]
        assert bare.code(streams[-1]) == Code.UNAVAILABLE
        assert b"TRTBUILD_MAX_QUEUED_REQUESTS" in bare.trailers[streams[-1]][b"grpc-message"]
        bare.send(streams[0], b"\0\0\0\0\x09short")
        bare.send(streams[1], bytes(10))  # two messages
        assert [bare.code(stream) for stream in streams[:2]] == [Code.INVALID_ARGUMENT] * 2
    wait_for_requests(server, 0)


def test_a_client_that_says_goodbye_still_gets_its_answer(server):
    """As Node's does when it is closed. h2 itself would end the call, and checks here that no window is overrun."""
    with closing(Bare(server)) as bare:
        stream, rest = bare.start(raw_request(), 0.5)
        bare.socket.sendall(GoAwayFrame().serialize())
        bare.send(stream, rest)
        np.testing.assert_array_equal(bare.output(stream), np.maximum(ROWS, 0))


def test_what_is_not_grpc_is_hung_up_on(server):
    endless_frame = b"\xff\xff\xff\0\0\0\0\0\1" + bytes(2 * MIB)
    with closing(Bare(server)) as bare, pytest.raises(ConnectionError):
        bare.socket.sendall(endless_frame)
        while bare.socket.recv(MIB):
            pass
        raise ConnectionResetError
    with pytest.raises(Exception, match=r"disconnected|illegal|reset"):
        server.http.get(f"http://{server.grpc_address}/healthz")


@given(st.data())
def test_a_damaged_message_is_read_or_refused(bundles, data):
    message = bytearray(typed_request())
    for _ in range(3):
        message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    name_and_raw_offset(bytes(message))
    try:
        read = InferMessage(np.frombuffer(message, np.uint8))
        tensors = read.tensors(trtbuild.Bundle.open(bundles[-1]).manifest)
    except trtbuild.TrtbuildError:
        return
    assert sum(x.nbytes for x in tensors.values()) <= read.bytes_to_decode()


def test_long_and_unpacked_integers_are_read_as_protobuf_reads_them(bundles):
    random, manifest = np.random.default_rng(0), trtbuild.Bundle.open(bundles[-1]).manifest
    x = random.integers(-(2**63), 2**63, 50_000) >> random.integers(0, 64, 50_000)
    tensor = service_pb2.ModelInferRequest.InferInputTensor(
        name="int64_in", datatype="INT64", shape=[len(x) + 2], contents={"int64_contents": x}
    )
    tensor = tensor.SerializeToString() + b"\x2a\x05\x18\x07\x18\xac\x02"  # then 7 and 300, each with a tag
    message = b"\x2a" + service_pb2.InferParameter(int64_param=len(tensor)).SerializeToString()[1:] + tensor
    expected = service_pb2.ModelInferRequest.FromString(message).inputs[0].contents.int64_contents
    found = InferMessage(np.frombuffer(message, np.uint8)).tensors(manifest)["int64_in"]
    assert found.tolist() == list(expected) == [*x, 7, 300]


def test_it_listens_only_where_http_does_and_a_taken_port_is_an_error(server, bundles):
    listening = {
        x.laddr for x in psutil.Process(server.process.pid).net_connections() if x.status == "LISTEN"
    }
    port = int(server.grpc_address.partition(":")[2])
    assert listening == {("127.0.0.1", port), ("127.0.0.1", server.http.base_url.port)}
    done = cli("serve", bundles[0], "--port", 0, "--grpc-port", port, "--processes", 2)
    assert done.returncode == 1 and f"Cannot listen on 127.0.0.1:{port}" in done.stderr
    assert "Traceback" not in done.stderr


def test_two_processes_answer_and_drain(bundles, tmp_path):
    with Server(tmp_path, bundles[0], grpc_port=0, processes=2) as server, ExitStack() as stack:
        first, clients = psutil.Process(server.process.pid), {}

        def reach_both():
            bare = stack.enter_context(closing(Bare(server)))
            for process in (first, *first.children(recursive=True)):
                if bare.socket.getsockname() in [x.raddr for x in process.net_connections()]:
                    clients[process.pid] = bare
            return len(clients) == 2

        wait_for(reach_both)
        halfway = [(bare, *bare.start(raw_request(), 0.5)) for bare in clients.values()]
        wait_for_requests(server, 2)
        server.process.terminate()
        for bare, stream, rest in halfway:
            while not bare.was_told_to_go:
                assert bare.read()
            bare.send(stream, rest)
            np.testing.assert_array_equal(bare.output(stream), np.maximum(ROWS, 0))
        stack.close()
        server.process.wait(120)
        assert not re.search("Traceback|timeout graceful", server.log.read_text())


def test_a_client_that_stalls_or_idles_is_let_go(bundles, tmp_path):
    with Server(tmp_path, bundles[0], grpc_port=0, max_quiet_seconds=1) as server:
        with closing(Bare(server)) as bare:
            bare.makes_room = False
            streams = [bare.start(raw_request(), 0.5)[0], bare.start(raw_request(ROWS[:1]))[0]]
            assert [bare.code(x) for x in streams] == [Code.DEADLINE_EXCEEDED] * 2
            while not bare.was_told_to_go:
                assert bare.read()
            unsent = bare.h2.data_to_send()  # so this call sets off as if the GOAWAY were still on its way
            late, _ = bare.start(raw_request(ROWS[:1, :9], model_name="other"))
            bare.socket.sendall(unsent)
            assert bare.code(late) == Code.NOT_FOUND  # an answer, and not a refused stream
            while bare.read():
                pass
        wait_for_requests(server, 0)


@pytest.mark.gpu
def test_on_a_gpu(bundles, tmp_path):
    path = trtbuild.build(bundles[0].with_suffix(".onnx"), precision="fp32", verify=False, max_batch=8)
    with Server(tmp_path, path.save(tmp_path / "relu.trt"), grpc_port=0) as server:
        answer = result_of(call(server, raw_request()))
    np.testing.assert_array_equal(answer.as_numpy("y"), np.maximum(ROWS, 0))
    assert answer.get_response().parameters["runtime"].string_param == "tensorrt"
