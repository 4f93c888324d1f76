// A TOML editor that marks a mistake on its line. Its library is loaded only when it is first shown.

import { html } from "./template.js";
import { useEffect, useLayoutEffect, useRef, useState } from "./vendor/preact.js";

/** @typedef {typeof import("./vendor/codemirror.js")} Library */

const THEME = {
  "&": { maxHeight: "60vh" },
  "&.cm-focused": { outline: "none" },
  ".cm-scroller": { font: "var(--mono)", minHeight: "12em" },
  ".cm-content": { caretColor: "var(--text) !important" },
  ".cm-gutters": { background: "transparent !important", color: "var(--muted) !important", border: "none" },
  // The library's own mark is an inline image, which the page's content policy forbids.
  ".cm-lintRange-error": { backgroundImage: "none !important", textDecoration: "underline wavy var(--bad)" },
  ".cm-tooltip": { background: "var(--card) !important" },
  ".tok-comment": { color: "var(--muted)" },
  ".tok-string": { color: "var(--good)" },
  ".tok-atom, .tok-number": { color: "var(--blue)", fontWeight: "600" },
};

/**
 * @param {Library} library
 * @param {HTMLElement} host
 * @param {boolean} isReadOnly
 * @param {(text: string) => void} onChange
 */
function create(library, host, isReadOnly, onChange) {
  const { EditorState, EditorView, StreamLanguage } = library;
  const extensions = [
    library.lineNumbers(),
    library.history(),
    library.keymap.of([...library.defaultKeymap, ...library.historyKeymap]),
    StreamLanguage.define(library.toml),
    library.syntaxHighlighting(library.classHighlighter),
    EditorState.readOnly.of(isReadOnly),
    EditorView.lineWrapping,
    EditorView.theme(THEME),
    EditorView.contentAttributes.of({ "aria-label": "Rules" }),
    EditorView.updateListener.of(({ docChanged, state }) => docChanged && onChange(state.doc.toString())),
  ];
  // Inside a shadow root its styles need no <style> element, which the page's content policy forbids.
  const root = host.shadowRoot ?? host.attachShadow({ mode: "open" });
  return new EditorView({ extensions, root, parent: root });
}

/**
 * @param {object} props
 * @param {string} props.text
 * @param {boolean} props.isReadOnly
 * @param {{line?: number, message: string}} [props.mistake]
 * @param {(text: string) => void} props.onChange
 */
export function Editor({ text, isReadOnly, mistake, onChange }) {
  const host = useRef(/** @type {HTMLElement | null} */ (null));
  const changed = useRef(onChange);
  changed.current = onChange;
  /** The text that the editor and its owner last agreed on. */
  const agreed = useRef("");
  const [loaded, setLoaded] = useState(
    /** @type {{library: Library, view: ReturnType<typeof create>} | null} */ (null),
  );
  const [hasFailed, setFailed] = useState(false);

  useEffect(() => {
    const report = (/** @type {string} */ typed) => {
      if (typed !== agreed.current) changed.current((agreed.current = typed));
    };
    const open = (/** @type {Library} */ library) =>
      host.current && setLoaded({ library, view: create(library, host.current, isReadOnly, report) });
    import("./vendor/codemirror.js").then(open, () => setFailed(true));
  }, []);
  useEffect(() => () => loaded?.view.destroy(), [loaded]);
  // Not deferred, or a text from before the latest keystroke could be put back.
  useLayoutEffect(() => {
    if (!loaded || text === agreed.current) return;
    agreed.current = text;
    loaded.view.dispatch({ changes: { from: 0, to: loaded.view.state.doc.length, insert: text } });
  }, [loaded, text]);
  useEffect(() => {
    if (!loaded) return;
    const { state } = loaded.view;
    const line = mistake?.line && state.doc.line(Math.min(mistake.line, state.doc.lines));
    const marks = line
      ? [{ from: line.from, to: line.to, severity: /** @type {const} */ ("error"), message: mistake.message }]
      : [];
    loaded.view.dispatch(loaded.library.setDiagnostics(state, marks));
  }, [loaded, mistake]);

  return hasFailed
    ? html`<p class="bad">The editor could not be loaded. Reload the page.</p>`
    : html`<div class="editor" ref=${host}></div>`;
}
