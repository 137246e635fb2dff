// Uploads a model file or a JSON rule base as a new version.

import { LatestTaskRunner } from "../common/api.js";
import {
  createCallout,
  createCheckbox,
  createElement,
  createHint,
  createLabel,
  setChildren,
} from "../common/dom.js";
import { fetchStoredModels } from "../shell/catalog.js";
import { createPreview, fetchPreview, sendModelFile } from "./upload-preview.js";
import { CARRY_PINNED_LABEL, FORCE_LABEL, openSwitchDialog, runSwitch } from "./version-switch.js";

const MAX_NAME_LENGTH = 64;
const MAX_NOTE_LENGTH = 200;

/** Derives a valid model name from a file name. */
function deriveModelName(fileName) {
  const stem = fileName.replace(/\.[^.]*$/, "").replace(/[^\w.-]+/g, "-");
  return stem.replace(/^[_.-]+/, "").slice(0, MAX_NAME_LENGTH) || "model";
}

function formatEffect(isActive, activeVersion) {
  if (!isActive) return "It is only stored.";
  return activeVersion
    ? `It replaces version ${activeVersion} for every request.`
    : "It goes live at once.";
}

class UploadForm {
  file = createElement("input", { type: "file", required: true, change: () => this.#startCheck() });
  name = createElement("input", {
    required: true,
    maxlength: MAX_NAME_LENGTH,
    pattern: "[A-Za-z0-9][\\w.\\-]*",
    title: "Letters, digits, dots, hyphens and underscores",
    spellcheck: "false",
    autocapitalize: "off",
    input: () => this.#handleName(),
  });
  note = createElement("input", { maxlength: MAX_NOTE_LENGTH, placeholder: "the file's name" });
  activate = createCheckbox(true);
  migratePinned = createCheckbox(true);
  force = createCheckbox();
  #previewContainer = createElement("div", { class: "stack", role: "status" });
  #effect = createHint();
  #progress = createElement("progress", { "aria-label": "Sent", hidden: true });
  #taskRunner = new LatestTaskRunner();
  #openModelName;
  #hasTypedName = false;
  // A snapshot, so that the upload replaces only the version that the dialog has named.
  #storedModels = null;
  #preview = null; // Null until the file has been checked under the current name.
  #pendingCheck;

  constructor(openModelName) {
    this.#openModelName = openModelName;
    this.nodes = [
      createLabel("Model file or JSON rule base", this.file),
      createLabel("Name", this.name),
      createLabel("Note", this.note),
      this.#previewContainer,
      createLabel("Switch to it", this.activate),
      createLabel(CARRY_PINNED_LABEL, this.migratePinned),
      createLabel(FORCE_LABEL, this.force),
      this.#effect,
      this.#progress,
    ];
    this.activate.onchange = () => this.#renderOptions();
    this.#renderOptions();
  }

  abortCheck() {
    this.#taskRunner.abort();
  }

  #findModel(name = this.name.value) {
    return this.#storedModels?.find((model) => model.name === name);
  }

  #renderOptions() {
    const activeVersion = this.#findModel()?.version;
    const isReplacement = this.activate.checked && Boolean(activeVersion);
    this.#effect.textContent = this.#preview
      ? formatEffect(this.activate.checked, activeVersion)
      : "";
    this.migratePinned.parentElement.hidden = !isReplacement;
    this.force.parentElement.hidden = !isReplacement;
  }

  /** Proposes the open model's name only for a file that can take its place. */
  async #proposeName(file, signal) {
    const openName = this.#openModelName;
    const preview = this.#findModel(openName)?.version
      ? await fetchPreview(openName, file, signal)
      : null;
    const isSuccessor = preview ? !preview.problems.length : !this.#storedModels.length;
    this.name.value = isSuccessor ? openName : deriveModelName(file.name);
    return this.name.value === openName ? preview : null;
  }

  async #checkFile(file, signal) {
    this.#storedModels ??= await fetchStoredModels(signal);
    let preview = this.#hasTypedName ? null : await this.#proposeName(file, signal);
    const activeVersion = this.#findModel()?.version;
    if (activeVersion) preview ??= await fetchPreview(this.name.value, file, signal);
    this.#preview = preview ?? { problems: [] };
    setChildren(
      this.#previewContainer,
      activeVersion && createPreview(preview, this.name.value, activeVersion),
    );
    this.#renderOptions();
  }

  #startCheck() {
    const [file] = this.file.files;
    this.#preview = null;
    if (!this.#hasTypedName) this.name.value = ""; // Nothing is submitted under an unseen name.
    this.force.checked = false; // It applied to another file or model.
    this.#effect.textContent = "";
    if (!file || (this.#hasTypedName && !this.name.validity.valid)) {
      this.abortCheck();
      setChildren(this.#previewContainer);
      return;
    }
    setChildren(this.#previewContainer, createHint("Checking the file…"));
    this.#pendingCheck = this.#taskRunner.run(
      (signal) => this.#checkFile(file, signal),
      (error) => setChildren(this.#previewContainer, createCallout("error", error.message)),
    );
  }

  #handleName() {
    this.#hasTypedName = true;
    this.#startCheck();
  }

  async uploadFile(signal) {
    if (!this.#preview && !this.#taskRunner.isRunning) this.#startCheck();
    await this.#pendingCheck;
    signal.throwIfAborted();
    if (!this.#preview) throw new Error("The file was not uploaded.");
    const [file] = this.file.files;
    const modelName = this.name.value;
    const isActive = this.activate.checked;
    if (isActive && this.#preview.problems.length && !this.force.checked) {
      throw new Error(`Give it another name, or tick “${FORCE_LABEL}”.`);
    }

    const stored = this.#findModel();
    const note = this.note.value.trim() || [...file.name].slice(0, MAX_NOTE_LENGTH).join("");
    const options = {
      query: {
        activate: isActive,
        pinned: this.migratePinned.checked ? "carry" : "drop",
        force: this.force.checked,
        note,
      },
      ifMatch: isActive ? (stored?.version ?? null) : undefined,
      signal,
      onProgress: (fraction) => Object.assign(this.#progress, { hidden: false, value: fraction }),
    };
    const latestVersion = stored?.versions.at(-1)?.version ?? 0;
    const isUploaded = (item) =>
      item.version > latestVersion &&
      item.note === note &&
      !item.checkpoint &&
      item.active === isActive;
    const findVersion = ({ versions }) => versions.findLast(isUploaded)?.version;
    try {
      const response = await runSwitch(
        modelName,
        () => sendModelFile(modelName, file, options),
        findVersion,
        signal,
      );
      return { modelName, response, isActive };
    } finally {
      this.#progress.hidden = true;
    }
  }
}

export async function promptForUpload(openModelName) {
  const form = new UploadForm(openModelName);
  await openSwitchDialog({
    heading: "Upload a model",
    content: form.nodes,
    errorClearingInputs: [form.file, form.name],
    submitLabel: "Upload",
    onSubmit: (signal) => form.uploadFile(signal),
  });
  form.abortCheck();
}
