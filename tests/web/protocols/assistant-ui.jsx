// A minimal assistant-ui thread, whose user messages can be edited.
import { AssistantRuntimeProvider, ActionBarPrimitive, ComposerPrimitive, MessagePrimitive, ThreadPrimitive } from "@assistant-ui/react";
import { AssistantChatTransport, useChatRuntime } from "@assistant-ui/react-ai-sdk";

const transport = new AssistantChatTransport({ api: "http://127.0.0.1:8000/api/chat" });

const Composer = ({ label }) => (
  <ComposerPrimitive.Root>
    <ComposerPrimitive.Input aria-label={label} />
  </ComposerPrimitive.Root>
);
const components = {
  UserMessage: () => (
    <MessagePrimitive.Root>
      <MessagePrimitive.Parts />
      <ActionBarPrimitive.Edit>Edit</ActionBarPrimitive.Edit>
    </MessagePrimitive.Root>
  ),
  AssistantMessage: () => <MessagePrimitive.Parts />,
  EditComposer: () => <Composer label="Edited text" />,
};

export function Chat() {
  return (
    <AssistantRuntimeProvider runtime={useChatRuntime({ transport })}>
      <ThreadPrimitive.Messages components={components} />
      <Composer label="New text" />
    </AssistantRuntimeProvider>
  );
}
