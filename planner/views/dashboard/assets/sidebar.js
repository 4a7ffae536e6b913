// The sidebar: shows what the server sent for the controls, and reads what the user did to them.
window.sidebar = (() => {
  const BOX = "control-others";
  const NOT_TEXT = /\.(safetensors|bin|pt|pth|ckpt|gguf|onnx|npy|npz|pkl|model|parquet|zip|tar|tgz|7z|pdf|docx?|xlsx?|pptx?|exe|so|sqlite|nsys-rep|png|jpe?g|gif|mp4)$/i;
  const element = (id) => document.getElementById(id);
  const set = (id, props) => window.dash_clientside.set_props(id, props);
  const shown = { [BOX]: { value: "" } }; // by a control's id
  let sentText = "";

  // The box's text if it is not what the server last filled in, beside that.
  function typed() {
    const text = element(BOX)?.value ?? "";
    return text.trim() === shown[BOX].value ? undefined : [shown[BOX].value, text];
  }

  return {
    BOX,
    typed,
    hasNewText: () => typed() && typed()[1] !== sentText,
    takeText() {
      sentText = typed()?.[1] ?? "";
      return typed();
    },
    // Text is replaced only if the server has taken it, so a typing error loses none of it.
    showText(control, takenText) {
      if (typed() && typed()[1] !== takenText) {
        if (takenText !== undefined) shown[BOX] = control;
        return;
      }
      shown[BOX] = control;
      set(BOX, { value: control.value });
    },
    showMenus(controls, uploads) {
      for (const field of document.querySelectorAll("aside .menu")) {
        const id = field.id.replace(/-field$/, ""), control = controls[id], before = shown[id];
        field.hidden = !control;
        if (!control) continue;
        shown[id] = control;
        const props = {};
        if (JSON.stringify(control.options) !== JSON.stringify(before?.options)) props.options = control.options;
        if (control.value !== before?.value) props.value = control.value;
        if (Object.keys(props).length) set(id, props);
      }
      element("uploads").innerHTML = uploads;
    },
    // Of the menus that Dash says have changed, those that the user changed: their values, by the key that each sets.
    chosen(triggered) {
      const chosen = {};
      for (const { prop_id, value } of triggered) {
        const control = shown[prop_id.replace(/\.value$/, "")];
        if (control && value != null && value !== control.value) chosen[control.key] = control.value = value;
      }
      return chosen;
    },
    // Why these files are not sent, if they are not.
    refusalOf(files) {
      const megabytes = (bytes) => `${Math.round(bytes / 1e5) / 10} MB`;
      const limit = Number(element("upload-area").dataset.maxBytes);
      const size = files.reduce((sum, file) => sum + file.size, 0);
      const wrong = files.find((file) => NOT_TEXT.test(file.name) || /^(image|audio|video)\//.test(file.type));
      if (wrong) return `${wrong.name}: not a kind of file that this page reads. Upload a scenario, config.json, profile, script, log or trace.`;
      if (size > limit) return `${files.map((file) => file.name).join(", ")}: ${megabytes(size)} is too large. One upload takes up to ${megabytes(limit)}.`;
    },
  };
})();
