// Requests to the service. The key lives only in this tab's memory.

const PAGE_SIZE = 100;
const UNREACHABLE = "The server cannot be reached. Check that it is running, then try again.";

export const session = { key: "", needsKey: false, isOpen: false, hasStore: false, mayBuild: false, mayInfer: false, onUnauthorized() {} };

// A browser reports a file that it can no longer read just as it reports a dead server.
async function explained(error, body) {
  if (error.name === "AbortError") return error;
  const files = (body instanceof FormData ? [...body.values()] : [body]).filter((part) => part instanceof File);
  for (const file of files) {
    const isReadable = await file.slice(0, 1).arrayBuffer().then(({ byteLength }) => byteLength, () => 0); // a deleted file can read as empty
    if (!isReadable) return new Error(`${file.name} is a folder, or has changed since you chose it. Choose the file again.`);
  }
  return new Error(UNREACHABLE);
}

const lost = async (error) => Promise.reject(await explained(error));

// The server's advice on which route to call is no use here. Its quotations of the user's text are left alone.
export const withoutRoutes = (text) => text.replaceAll(/(?<=\.) (?:[^.']|\b'\b)*(?:(?:GET|PUT|POST|DELETE) \/v\d|With curl).*?\.(?= [A-Z]|$)/g, "");

export async function request(path, options = {}) {
  const headers = { ...options.headers, ...(session.key && { Authorization: `Bearer ${session.key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(async (error) => {
    throw await explained(error, options.body);
  });
  if (response.ok) return response;
  if (response.status === 401) session.onUnauthorized();
  const refusal = (message) => Object.assign(new Error(message), { status: response.status });
  if (response.status === 401) throw refusal(session.key ? "That API key is wrong." : "Enter an API key first.");
  const problem = await response.json().catch(() => ({}));
  throw refusal(withoutRoutes(problem.detail ?? `The server answered ${response.status}.`));
}

export const json = async (path, options) => (await request(path, options)).json().catch(lost);
export const blob = async (path, options) => (await request(path, options)).blob().catch(lost);

// The first page, with the `list` of every later page added to its own.
export async function allPages(path, options, list = "items") {
  const first = `${path}${path.includes("?") ? "&" : "?"}limit=${PAGE_SIZE}`;
  const whole = await json(first, options);
  for (let page = whole; page.next; ) {
    page = await json(`${first}&cursor=${encodeURIComponent(page.next)}`, options);
    whole[list].push(...page[list]);
  }
  return whole;
}

export async function* pieces(response, separator) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  try {
    for (let chunk; !(chunk = await reader.read().catch(lost)).done; ) {
      const whole = (pending + chunk.value).split(separator);
      pending = whole.pop();
      yield* whole;
    }
  } finally {
    reader.cancel().catch(() => {}); // the server stops when the caller does
  }
}

// EventSource cannot send a key, so the stream is read by hand.
export async function* events(path, options) {
  for await (const block of pieces(await request(path, options), "\n\n")) {
    const [, kind, data] = block.match(/^event: (\w+)\ndata: (.*)$/s) ?? [];
    if (kind) yield { kind, data: JSON.parse(data) };
  }
}

// Resolves to the answer's headers.
export async function download(path, filename) {
  const response = await request(path);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob().catch(lost));
  link.download = filename;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return response.headers;
}
