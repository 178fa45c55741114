"""Each task's results on the page."""

import base64
import io
import json
import shlex
import subprocess

import numpy as np
import onnx
import safetensors.numpy
from faster_coco_eval import mask as coco_mask
from PIL import Image
from playwright.sync_api import expect

import trtbuild
from tests.api.page import visitor
from tests.api.page.visitor import KEY, PHOTO, assert_boxes_frame_the_shapes, press, screenshot, visit
from tests.frontends.onnx import models as onnx_models
from tests.release.models import write_models
from tests.support import shapes
from tests.support.server import wait_for

MARKUP = ["<img src=x onerror=document.title=1>", "<b>" + "w" * 90, "</li><script>document.title=2</script>"]


def test_class_names_stay_text_and_fit_a_phone(browser, server, stock):
    with visit(browser, server, engine=stock.engine("n" * 64, "<b>" * 30, names=MARKUP), width=360) as page:
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, MARKUP)
        captions = page.locator("#detections li").all_text_contents()
        assert {text.rpartition(" ")[0] for text in captions} == {*MARKUP}
        assert page.locator("main :is(img, b, script)").count() == 1  # the photo
        assert page.title() == "trtbuild"
        screenshot(page, "phone")
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_image_is_shown_as_the_server_decoded_it(browser, server, stock):
    upright, exif = Image.fromarray(visitor.PICTURE), Image.Exif()
    exif[0x112] = 6
    sideways = upright.transpose(Image.Transpose.ROTATE_90)
    files = {
        "sideways.webp": shapes.encode(sideways, "WEBP", exif=exif, quality=95, method=0),
        "pages.tif": shapes.encode(upright, "TIFF", save_all=True, append_images=[sideways]),
    }
    with visit(browser, server, engine=stock.engine()) as page:
        for name, content in files.items():
            page.locator("#photo").set_input_files({"name": name, "mimeType": "", "buffer": content})
            assert_boxes_frame_the_shapes(page, shapes.NAMES)
            shown = Image.open(io.BytesIO(page.locator("#image").screenshot())).convert("RGB")
            assert np.abs(np.asarray(shown.resize(upright.size), int) - visitor.PICTURE).mean() < 10
        expect(page.locator("#result-notes")).to_contain_text("only the first")


def test_thresholds_move_the_result_as_far_as_the_engine_allows(browser, server, stock):
    files = {name: file for name, file in stock.manifest["files"].items() if name != "head.engine"}
    engine, built_in = stock.engine(), stock.engine(head_outputs=None, files=files)
    with visit(browser, server, engine=engine) as page:
        page.locator("#photo").set_input_files(PHOTO)
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        page.locator("#try-conf").fill("0.05")
        page.get_by_role("slider", name="Overlap limit").fill("1")
        (result,) = server.predict(engine, PHOTO["buffer"], conf=0.05, iou=1).json()["results"]
        assert len(result["detections"]) > len(visitor.BOXES)
        expect(page.locator("#outlines polygon")).to_have_count(len(result["detections"]))
        expect(page.locator("#curl")).to_contain_text("predict?conf=0.05&iou=1'")
        press(page, "Reset to built values")
        assert_boxes_frame_the_shapes(page, shapes.NAMES)
        page.locator("#try-classes").fill("circle")
        page.keyboard.press("Enter")
        expect(page.locator("#detections li")).to_contain_text(["circle"])
        expect(page.locator("#detections li")).to_have_count(1)

        page.locator("#engines").select_option(built_in)
        expect(page.get_by_role("slider", name="Overlap limit")).to_be_hidden()
        expect(page.locator("#try-conf")).to_have_attribute("min", "0.25")


def test_the_curl_command_repeats_the_pages_request(browser, server, stock, tmp_path, width):
    engine = stock.engine(f"copied-{width}")
    (photo := tmp_path / 'it\'s; $HOME, "a".png').write_bytes(PHOTO["buffer"])
    with visit(browser, server, width=width, refusals=["401"], has_key=False) as page:
        page.locator("#key").fill(KEY)
        press(page, "Use key")
        page.locator("#engines").select_option(engine)
        page.locator("#try-max_det").fill("2")
        with page.expect_response("**/predict?*") as made:
            page.locator("#photo").set_input_files(photo)
        expect(page.locator("#detections li")).to_have_count(2)
        listed = page.locator("#detections li").all_text_contents()
        press(page, "Copy curl command")
        expect(page.locator("#copy")).to_have_text("Copied")
        command = page.evaluate("navigator.clipboard.readText()")
    assert shlex.split(command)[-1] == made.value.url
    stock.engine(f"copied-{width}")  # the name moves on
    run = subprocess.run(
        ["bash", "-c", f"KEY={KEY}; {command} --noproxy '*'"], cwd=tmp_path, capture_output=True, check=True
    )
    answer = json.loads(run.stdout)
    assert answer["engine_id"] == engine
    assert [f"{x['name']} {x['score']:.2f}" for x in answer["results"][0]["detections"]] == listed


def canvas_of(page):
    encoded = page.locator("#pixels").evaluate("(canvas) => canvas.toDataURL()").partition(",")[2]
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded))))


def points_of(page, selector):
    texts = page.locator(f"#outlines {selector}").evaluate_all(
        "all => all.map((x) => x.getAttribute('points'))"
    )
    return [list(map(float, text.split())) for text in texts]


def run_on(page, engine):
    """Returns the server's result, once the page shows it."""
    with page.expect_response(f"**/{engine}/predict") as response:
        page.locator("#engines").select_option(engine)
    expect(page.locator("#predict-status")).to_contain_text("on the CPU")
    return response.value.json()["results"][0]


def test_the_page_shows_maps_and_vectors(browser, server, stock, tmp_path):
    def engine(head, shape, nodes, **options):
        text = f"(float[1,3,32,32] x) => (float[{shape}] y) {{ {nodes} }}"
        onnx.save(onnx_models.model(text), tmp_path / "net.onnx")
        return stock.engine(bundle=trtbuild.build(tmp_path / "net.onnx", head=head, verify=False, **options))

    semantic = engine("semantic", "1,3,32,32", "y = Neg(x)", names="lacks red,lacks green,lacks blue")
    depth = engine("depth", "1,1,32,32", "y = ReduceMean<axes=[1]>(x)")
    embedding = engine("embedding", "1,3", "y = ReduceMean<axes=[2,3], keepdims=0>(x)")
    halves = np.uint8([[(0, 99, 99)] * 30 + [(255, 255, 0)] * 30] * 40)
    with visit(browser, server, engine=stock.engine()) as page:
        page.locator("#photo").set_input_files(PHOTO | {"buffer": shapes.encode(halves)})
        run_on(page, semantic)
        left, right = wait_for(lambda: (x := canvas_of(page)).shape[:2] == (40, 60) and list(x[9, [2, -2]]))
        assert left[3] == right[3] == 128 and (left != right).any()
        assert set(page.locator("#classes span:first-child").all_text_contents()) == {
            "lacks red",
            "lacks blue",
        }
        low, high = run_on(page, depth)["depth"]["range"]
        wait_for(lambda: [np.argmax(x[:3]) for x in canvas_of(page)[9, [2, -2]] if x[3] == 204] == [2, 0])
        expect(page.locator("#detections li")).to_have_text([f"depth, {low:.3g} (blue) to {high:.3g} (red)"])
        vector = run_on(page, embedding)["embedding"]
        expect(page.locator("#detections li")).to_contain_text([f"embedding, 3 values: {vector[0]:.3g}, "])
        assert not canvas_of(page).any()


def test_the_page_shows_every_task(browser, server, stock, tmp_path):
    models = write_models(tmp_path)
    # COCO's 17 keypoints, of which only the left shoulder and elbow are visible.
    tensors = safetensors.numpy.load_file(weights := models["pose"][1]["weights"])
    keypoints = np.float32([[number / 8, 0, 9 if number in (5, 7) else -9] for number in range(17)])
    tensors |= {
        "head.cv4.0.2.weight": np.zeros((51, 16, 1, 1), np.float32),
        "head.cv4.0.2.bias": keypoints.ravel(),
    }
    safetensors.numpy.save_file(tensors, weights)
    engines = {
        task: stock.engine(bundle=trtbuild.build(models[task][0], verify=False, **models[task][1]))
        for task in ("segment", "pose", "obb", "classifier")
    }
    with visit(browser, server, engine=(detector := stock.engine())) as page:
        page.locator("#photo").set_input_files(PHOTO)
        covered = np.any(
            [coco_mask.decode(x["mask"]) for x in run_on(page, engines["segment"])["detections"]], axis=0
        )
        assert covered.any()
        np.testing.assert_array_equal(canvas_of(page)[..., 3] > 0, covered)
        screenshot(page, "segment")

        people = run_on(page, engines["pose"])["detections"][::-1]
        assert people and points_of(page, ".bone") == [
            x["keypoints"][7][:2] + x["keypoints"][5][:2] for x in people
        ]
        expect(page.locator("#outlines .joint")).to_have_count(2 * len(people))
        screenshot(page, "pose")

        turned = run_on(page, engines["obb"])["detections"][::-1]
        assert turned and points_of(page, "polygon") == [np.ravel(x["corners"]).tolist() for x in turned]

        classes = run_on(page, engines["classifier"])["classes"]
        expect(page.locator("#classes span:first-child")).to_have_text([x["name"] for x in classes])
        expect(page.locator("#outlines *")).to_have_count(0)
        screenshot(page, "classify")

        run_on(page, detector)
        expect(page.locator("#classes li")).to_have_count(0)
        page.get_by_text("More settings").click()
        page.locator("#try-secondary").fill(engines["classifier"])
        with page.expect_response("**/predict?secondary=*") as response:
            page.keyboard.press("Enter")
        crops = response.value.json()["results"][0]["secondary"]
        expect(page.locator("#detections li")).to_contain_text(
            [f": {x['classes'][0]['name']} " for x in crops]
        )
