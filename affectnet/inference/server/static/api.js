// Requests to the server. A failed request throws an Error whose message is suitable for display.

const CONNECTION_ERROR = "The server cannot be reached. Check that it is still running, and try again.";

async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(rethrowConnectionError);
  if (!response.ok) {
    const body = await response.json().catch(() => ({ error: `The server answered with status ${response.status}.` }));
    throw new Error(body.error);
  }
  return response;
}

function rethrowConnectionError(error) {
  throw error.name === "AbortError" ? error : new Error(CONNECTION_ERROR);
}

function postForm(path, fields, signal) {
  const body = new FormData();
  for (const [name, value] of Object.entries(fields)) body.append(name, value);
  return sendRequest(path, { method: "POST", body, signal });
}

export async function fetchInfo() {
  return (await sendRequest("info")).json();
}

/** Return the decoded recording as the ArrayBuffer of a WAV file. */
export async function decodeRecording(fields, signal) {
  return (await postForm("decode", fields, signal)).arrayBuffer().catch(rethrowConnectionError);
}

export async function predictRows(fields, signal) {
  return (await postForm("predict", fields, signal)).json();
}

/** Return the rows, the summary and the files of a recording. `onProgress` receives each progress event. */
export async function analyzeRecording(fields, signal, onProgress) {
  const reader = (await postForm("analyze", fields, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  while (true) {
    const { value, done } = await reader.read().catch(rethrowConnectionError);
    if (done) throw new Error(CONNECTION_ERROR);
    const lines = (partialLine + value).split("\n");
    partialLine = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error);
      if (event.result) return event.result;
      onProgress(event.progress);
    }
  }
}
