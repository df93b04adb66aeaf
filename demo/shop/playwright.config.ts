import { defineConfig } from "@playwright/test"

const port = Number(process.env.PORT ?? 4173)

export default defineConfig({
  testDir: "e2e",
  expect: { timeout: 1500 },
  use: { baseURL: `http://127.0.0.1:${port}`, viewport: { width: 640, height: 360 } },
  webServer: { command: "node src/server.ts", url: `http://127.0.0.1:${port}`, reuseExistingServer: !process.env.CI },
})
